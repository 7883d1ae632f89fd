"""Forward latency by token count, which the cost model uses."""
