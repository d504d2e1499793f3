"""What releases of cuDNN's front end need beyond their metadata."""

from imgbuild.frameworks.model import Project, Rule, Rules

FRONTEND_NOTES = "NVIDIA/cudnn-frontend release notes"

RULES = Rules(
    {
        "nvidia-cudnn-frontend": Project(
            (
                Rule("<1.11", FRONTEND_NOTES, cudnn=">=8.5"),
                Rule(">=1.11", FRONTEND_NOTES, cudnn=">=9"),
                Rule("<1.12", FRONTEND_NOTES, "<13"),
                Rule("==1.10.*", FRONTEND_NOTES, best_with_cudnn=">=9.7"),
                Rule(">=1.11,<1.13", FRONTEND_NOTES, best_with_cudnn=">=9.8"),
                Rule("==1.13.*", FRONTEND_NOTES, best_with_cudnn=">=9.11"),
                Rule(">=1.14,<1.16", FRONTEND_NOTES, best_with_cudnn=">=9.12"),
                Rule("==1.16.*", FRONTEND_NOTES, best_with_cudnn=">=9.15"),
                Rule("==1.17.*", FRONTEND_NOTES, best_with_cudnn=">=9.17"),
                Rule("==1.18.*", FRONTEND_NOTES, best_with_cudnn=">=9.18.1"),
                Rule("==1.19.*", FRONTEND_NOTES, best_with_cudnn=">=9.19.1"),
                Rule(">=1.20,<1.23", FRONTEND_NOTES, best_with_cudnn=">=9.20"),
                Rule(">=1.23", FRONTEND_NOTES, best_with_cudnn=">=9.21"),
            ),
            newest="1.35",
            follows="cudnn",
        ),
    }
)
