"""PyTorch: global hooks on the optimizer, the loss scaler and backward; nothing on the model."""
