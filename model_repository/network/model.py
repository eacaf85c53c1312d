from covidnets.server.steps.network import Network

TritonPythonModel = Network
