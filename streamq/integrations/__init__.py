"""streamq inside other frameworks. Each module imports only the framework that it is named after."""
