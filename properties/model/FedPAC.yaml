# It has FedProto's penalty. The head is trained first, and without `server_adam` at ten times the learning rate. A
# client uploads its class means and counts, its weights and a variance.

prototype_weight: 1.0
