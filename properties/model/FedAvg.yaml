# This model has no settings beyond those of federated.yaml, sensing.yaml and network.yaml.
