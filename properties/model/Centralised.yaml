# This model has no settings beyond those of federated.yaml and sensing.yaml.
