# The options are commented out, since a plug-in may take this name and have others. Set them as attention.<option>.
name: qk_norm
# norm: layer # or rms
