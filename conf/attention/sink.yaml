# The options are commented out, since a plug-in may take this name and have others. Set them as attention.<option>.
name: sink
# start_as_softmax: false # true leaves a pretrained model unchanged until it is trained further
