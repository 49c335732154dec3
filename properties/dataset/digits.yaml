# scikit-learn's 1,797 handwritten digits of 8 x 8 pixels (Alpaydin and Kaynak, UCI).
n_clients: 10
image_patches: 2
