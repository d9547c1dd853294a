"""The implementation of `sartor.workloads`: single layers that callers run without a model."""
