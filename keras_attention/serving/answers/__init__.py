"""From a task model's outputs to answers, as TensorFlow ops that an export and a pipeline share."""
