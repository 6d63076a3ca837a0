# Every layer's cache write and attention on made-up activations, checked against a reference.
name: replay
check_every: 1 # check every n-th request, at the end of its prompt and at its last token
check_layers: 2 # layers in each check; successive checks go round all the layers
