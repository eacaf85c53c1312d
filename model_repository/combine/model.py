from covidnets.server.steps.combine import Combine

TritonPythonModel = Combine
