"""A vocabulary for writing vector code through LLVM, and for running it. It knows nothing of pooling."""
