"""Put on a job's PYTHONPATH. It runs in any Python from 3.8, with the standard library alone."""
