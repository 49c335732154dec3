# What MRFF and its baselines share. A model's file is applied on top of this.
LABEL_FIELD: label              # A column of 0 and 1.
threshold: ~                    # Or, for example, {rating: 4}: a click is a rating of at least 4.
item_features: ~                # Token columns of the .item file. ~ means all except titles and other nearly unique ones.
user_features: ~                # The same for the .user file.
embed_item_id: false            # Use the item id as one more feature. It is always used if items have no other.
max_feature_values: 2000        # A feature keeps this many of its most frequent values. The rest share one embedding.
MAX_ITEM_LIST_LENGTH: 65
valid_metric: LogLoss           # Or AUC.

backbone: SASRec                # SASRec, HSTU or LLaMA.
embedding_size: 8               # For each feature. The model's width is this times the number of item features.
n_layers: 2
ffn_size: ~                     # ~ means the model's width, or 128 for LLaMA.
dropout_prob: 0.5
past_labels: true               # Let the prediction read summaries of the user's strictly earlier clicks. Not in the paper.

public_ffns: 1                  # Feed-forward layers that all users share.
private_ffn: false
private_head: false             # Keep the prediction layers on the client, as FedPer does.
n_groups: 0
routing: gate                   # gate: as in the paper. straight_through: clicks train the gate too. random: fixed.
balance_weight: 0.1
balance_form: paper             # paper: a sum over all groups. code: the chosen group alone.

federation: federated           # federated; local: nothing is shared; central: one model on all the data.
learning_rate: 0.01             # For shared weights.
private_learning_rate: 0.0003   # For private weights, which overfit quickly. ~ means learning_rate.
                                # Each round uses a newly initialised Adam.
server_adam: true               # Clients send gradients, and the server runs Adam.
                                # false: as in the paper, each client runs a newly initialised Adam.
gate_learning_rate: 0.5         # For the gates, which use plain SGD. ~ uses Adam, with which the groups oscillate.
gate_centring: true             # A gate reads its input minus the mean input of the last round's clients.
central_learning_rate: 0.003    # For federation: central.
local_epochs: 1                 # A client's steps in a round. Each is an epoch, because it reads all the client's targets.
local_learning_rate: 0.1        # With server_adam and several local epochs: plain SGD on the shared weights, between them.
proximal_weight: 0.0            # FedProx's μ, for the shared weights. It needs several local epochs.

laplace_noise: 0.0              # The scale of the MRFF paper's Laplace noise on uploads. It gives no privacy guarantee.
clip_update: ~                  # Each client clips its upload to this L2 norm.
noise_multiplier: 0.0           # The server adds Gaussian noise to its sums, with standard deviation this x clip_update.
privacy_delta: 1e-5             # The delta at which epsilon is reported. docs/privacy.md has the guarantee.
