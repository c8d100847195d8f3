# The options are commented out, since a plug-in may take this name and have others. Set them as attention.<option>.
name: neutreno
# lam: 0.6 # weighs the pull toward layer 0's values
