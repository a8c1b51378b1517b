"""The jobs that put questions to the sites, and train nothing."""

from silonorm.federation.server.rehearsal import rehearse
from silonorm.federation.server.survey import survey

INQUIRIES = {"cohort": survey, "rehearsal": rehearse}
