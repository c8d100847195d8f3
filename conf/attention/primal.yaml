# The options are commented out, since a plug-in may take this name and have others. Set them as attention.<option>.
name: primal
# rank: 96 # the number of singular directions
# eta: 0.05 # weighs the auxiliary loss
