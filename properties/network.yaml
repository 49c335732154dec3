# What the sensing models that train a network share. It is applied on top of sensing.yaml.
#
# `convolutions` has `n_layers` convolutions with a stride of 2, and its features are the means of every layer's outputs.
# `transformer` is the FedAli paper's HART for windows, and a small ViT for images. Pre-training pools the training
# samples, which a real federation could not do, unless `pretrain_dataset` names a public set.

baseline: true                  # Also score FedRidge. A run with privacy settings or real sites never does.

network: convolutions           # Or transformer, the paper's; or your own module:Class.
derived_channels: true          # Add each three-axis sensor's vector length, and each channel's deviation from its
                                # mean in the window, compressed by asinh so that small movements count.
hidden_size: 64
n_layers: 3
head_size: 128
dropout_prob: 0.1

# The transformer's alone. Giving one of them, or pretrain_epochs, chooses that network.
inner_size: 128
n_heads: 2
patch_size: ~                   # In time steps or pixels. ~ cuts a window into 8 patches, and an image by image_patches.
image_patches: 4                # The number of patches along an image's longer side.
drop_path: 0.0                  # Stochastic depth. The probability rises from 0 to this value in the last block.

local_epochs: 1
train_batch_size: 32
label_smoothing: 0.1            # A probability is then seldom much above 0.9.
server_adam: true               # Clients train shared weights by SGD, and the server runs Adam on their mean change.
                                # false: as in the papers, clients run a new Adam in each round, and the server averages.
learning_rate: 0.01             # For Adam, on the server and on the clients. It trains private weights too.
local_learning_rate: 0.05       # For SGD.
lr_decay_round: 30              # In round r after this one, both rates are multiplied by this / r. ~ keeps them.

pretrain_epochs: 0              # Epochs of training as a masked autoencoder, before the first round.
pretrain_dataset: ~             # The data set to pre-train on. ~ pools the training samples of this data set.
pretrain_learning_rate: 0.0003
mask_ratio: 0.6
