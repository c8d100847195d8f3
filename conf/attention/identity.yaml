# Hands the values through, in RPC's layers and with its tied keys: a control.
name: identity
