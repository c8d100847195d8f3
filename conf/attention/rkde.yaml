# The class has the defaults of loss and a, since a plug-in may take this name and have other options.
name: rkde
