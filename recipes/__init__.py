"""The recipes that come with trainkit, and the API that they share. docs/recipes.md describes it.

A recipe imports only these names and trainkit's, so its folder runs wherever it is copied to.
"""

from trainkit_recipes.decoding import read_text
from trainkit_recipes.files import by_split, find, require_size, split_named, split_of
from trainkit_recipes.labelled import Classifier, Labelled
from trainkit_recipes.records import Reading, Record
from trainkit_recipes.tables import Row, read_json_lines, read_table

__all__ = [
    "Classifier",
    "Labelled",
    "Reading",
    "Record",
    "Row",
    "by_split",
    "find",
    "read_json_lines",
    "read_table",
    "read_text",
    "require_size",
    "split_named",
    "split_of",
]
