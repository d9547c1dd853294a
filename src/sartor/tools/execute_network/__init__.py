"""The parts of `sartor execute-network`, which stands in for Arm NN's ExecuteNetwork."""
