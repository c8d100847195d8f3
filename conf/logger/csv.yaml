name: csv # logger=<name> chooses it; +logger.<name>._target_=<class> adds a Lightning logger
