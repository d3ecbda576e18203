"""TensorFlow Lite models, converted operator by operator onto `ops/`."""
