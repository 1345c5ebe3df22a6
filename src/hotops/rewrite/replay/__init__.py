"""`accelerate(model, graphs=True)`: each graph that Dynamo captures is recorded on the device, and replayed."""
