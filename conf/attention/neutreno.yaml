# The class has the defaults of lam, since a plug-in may take this name and have other options.
name: neutreno
