# The class has the defaults of p, i, d and beta, since a plug-in may take this name and have other options.
name: pid
