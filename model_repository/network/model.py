from covidnets.server.steps.network import RunNetwork

TritonPythonModel = RunNetwork
