"""`make bench-serving`: real `vllm serve` under HTTP load, with each connector and with none."""
