"""What a graph is made of: types, layouts, tensors, and the descriptors of ops."""
