"""`sartor bench`: load time, latency, throughput and memory."""
