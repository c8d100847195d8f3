# The options are commented out, since a plug-in may take this name and have others. Set them as attention.<option>.
name: pid
# p: 0.8 # weighs this layer's error
# i: 0.5 # weighs the sum of the errors so far
# d: 0.05 # weighs the error's change since the last layer
# beta: 0.1 # scales layer 0's values, from which the error is taken
