"""The study of Alshazly et al., doi:10.1101/2021.04.19.21255763, and its published figures."""

NETWORKS = ("covid_resnet", "covid_densenet", "resnet50", "densenet121")
BASELINE_OF = {"covid_resnet": "resnet50", "covid_densenet": "densenet121"}
ENSEMBLES = {
    "ensemble_1": ("covid_resnet", "covid_densenet"),
    "ensemble_2": ("covid_densenet", "densenet121"),
}
TASKS = {
    "three-class": ("covid", "healthy", "other"),
    "covid-vs-healthy": ("covid", "healthy"),
    "covid-vs-other": ("covid", "other"),
    "other-vs-healthy": ("healthy", "other"),
}
# Accuracy, precision, sensitivity, specificity and F1 of slices, in %, each the best of its models.
PUBLISHED = {
    "three-class": ("paper's best, macro", (83.89, 80.36, 82, 92, 81)),
    "covid-vs-healthy": ("paper's best, for covid", (93.96, 99.13, 94, 97.73, 95.80)),
}
