"""How the ranks share one model: averaging its gradients under DDP or FSDP, and checking that its replicas agree."""
