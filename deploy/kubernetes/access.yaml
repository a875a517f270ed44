ops: {token_file: ops.token, roles: admin}
clients: {anyone: true, roles: predict} # those that the network policy lets in
