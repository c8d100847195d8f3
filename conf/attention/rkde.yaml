# The options are commented out, since a plug-in may take this name and have others. Set them as attention.<option>.
name: rkde
# loss: huber # or hampel
# a: 0.2 # a point beyond this distance from the density estimate counts less
