import keras

# These files import TensorFlow, which the other backends do without.
if keras.backend.backend() != "tensorflow":
    collect_ignore = [
        "test_export.py",
        "test_limits.py",
        "test_requests.py",
        "test_server.py",
        "test_tasks.py",
        "test_warmup.py",
    ]
