"""`sartor execute-network`: a stand-in for Arm NN's ExecuteNetwork program."""
