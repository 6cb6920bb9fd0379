"""Works out how columns reach a model's inputs, and what it does with their padding."""
