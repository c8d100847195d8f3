# The class has the defaults of penalty, iterations, gamma, delta, eps, step and detach, since a plug-in may take this name and have other options.
name: pro
