# The options are commented out, since a plug-in may take this name and have others. Set them as attention.<option>.
name: pro
# penalty: mcp # or l1, huber, huber_mcp
# iterations: 3 # of reweighting
# gamma: 4.0 # under mcp and huber_mcp, a value at this distance gets the smallest weight
# delta: 4.0 # under huber and huber_mcp, a value within this distance keeps its weight
# eps: 0.01 # added to each distance, and the smallest factor of a weight
# step: 1.0 # how far the output moves toward each new average
# detach: false # true cuts the gradient through the distances
