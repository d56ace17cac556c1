"""MXNet: wrappers around Trainer, Module.update and backward; nothing on the model."""
