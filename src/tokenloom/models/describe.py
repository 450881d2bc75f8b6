"""From a model's files to its description, with the family that builds it."""

from tokenloom.loading.config_fields import transformers_config
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.description import ModelDescription
from tokenloom.models.families import built_in_family, plugin_family


def describe_model(files: ConfigFiles) -> ModelDescription:
    """A plug-in gets transformers' config object. A built-in family gets that object's attributes, which spares its
    start the import of transformers."""
    if (plugin := plugin_family(files.architecture)) is not None:
        return ModelDescription.of(files, transformers_config(files.raw, files.model, files.overridden), plugin)
    family = built_in_family(files.architecture)
    return ModelDescription.of(files, files.reader.result(), family)
