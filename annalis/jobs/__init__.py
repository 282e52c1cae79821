"""Long-running tools. A call starts a job, the model polls its handle, and any process can give it its result."""
