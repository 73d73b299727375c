"""Distributed training on torch.distributed: N ranks give the one-process answer, or stop and say why."""

from trainkit import moved
from trainkit.cli.stored import load
from trainkit.collectives.gather import gather
from trainkit.collectives.objects import all_gather_object, barrier, broadcast, main_first
from trainkit.collectives.reduce import Mean, all_index_add, all_index_reduce, all_reduce
from trainkit.data.collate import collate
from trainkit.data.loader import Loader
from trainkit.data.ragged import graph_collate, minibatch_collate, sparse_collate
from trainkit.data.sampler import RankSampler
from trainkit.data.shared import SharedDataset
from trainkit.errors import InputError, RankMismatch
from trainkit.modes.evaluate import evaluate
from trainkit.modes.export import export
from trainkit.modes.verify import verify
from trainkit.nn.batchnorm import SyncBatchNorm, sync_batchnorm
from trainkit.nn.capture import Extractor, capture, layer_names
from trainkit.parallel.replica_check import check_replicas
from trainkit.train.recipe import Recipe
from trainkit.train.step.loss import Local
from trainkit.train.trainer import fit
from trainkit.world import World, init

__all__ = [
    "Extractor",
    "InputError",
    "Loader",
    "Local",
    "Mean",
    "RankMismatch",
    "RankSampler",
    "Recipe",
    "SharedDataset",
    "SyncBatchNorm",
    "World",
    "all_gather_object",
    "all_index_add",
    "all_index_reduce",
    "all_reduce",
    "barrier",
    "broadcast",
    "capture",
    "check_replicas",
    "collate",
    "evaluate",
    "export",
    "fit",
    "gather",
    "graph_collate",
    "init",
    "layer_names",
    "load",
    "main_first",
    "minibatch_collate",
    "sparse_collate",
    "sync_batchnorm",
    "verify",
]

moved.register_old_names()
