"""The engine that runs a federation through Flower's ServerApp and ClientApp."""
