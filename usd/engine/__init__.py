"""The engine, its step, and the schedulers that choose what a step runs."""
