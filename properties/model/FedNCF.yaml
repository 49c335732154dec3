n_layers: 2                     # The depth of the MLP. Its width is ffn_size.
