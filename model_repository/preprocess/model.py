from covidnets.server.steps.preprocess import Preprocess

TritonPythonModel = Preprocess
