"""CTranslate2."""

from imgbuild.frameworks import Framework

FRAMEWORK = Framework("ctranslate2", "ctranslate2", rank=3)
