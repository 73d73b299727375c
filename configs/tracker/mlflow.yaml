_target_: trainkit.metrics.trackers.Tracker
library: mlflow
uri: null             # such as sqlite:///mlflow.db or http://host:5000; null: MLflow's own default
experiment: null      # null: MLFLOW_EXPERIMENT_NAME, or else trainkit
