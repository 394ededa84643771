# make test-rows          rows and files in one commit: PostgreSQL, SQLAlchemy, Django, Django's own tests
# make test-rows-site     a site under gunicorn, with kills and a full disk; RESCIND_ROUNDS makes it longer
# make test-rows-django-VERSION   the Django tests on another release, such as 6.0
# make bench-rows         uploads through the Django storage, beside FileSystemStorage
#
# Each installs its Python packages under build/. They need PostgreSQL's programs, in the folder of
# PG_CONFIG_15, and strace. Django 6 needs Python 3.12: name one in NEWER_PYTHON, or micromamba installs it.

ROWS_BUILD := build/rows
ROWS_DJANGO := 5.2
ROWS_PYTHON := $(ROWS_BUILD)/python/bin/python
NEWER_PYTHON ?= $(ROWS_PYTHON)

# $(call ROWS_RUN,Django's version)
ROWS_RUN = RESCIND_LIBRARY="$(CURDIR)/build/lib/$(SONAME)" \
    DJANGO_SOURCE="$(CURDIR)/$(ROWS_BUILD)/$(1)/source" \
    PYTHONPATH="$(subst $() $(),:,$(addprefix $(CURDIR)/bindings/,python python/tests python/tests_rows postgres))" \
    PATH="$(CURDIR)/build/bin:$(dir $(PG_CONFIG_15)):$$PATH" $(ROWS_BUILD)/$(1)/bin/python

.PHONY: test-rows test-rows-site bench-rows

$(ROWS_PYTHON):
	micromamba create -qy -p "$(CURDIR)/$(ROWS_BUILD)/python" -c conda-forge python=3.13

$(ROWS_BUILD)/$(ROWS_DJANGO)/bin/python:
	$(PYTHON) -m venv $(ROWS_BUILD)/$(ROWS_DJANGO)

$(ROWS_BUILD)/%/bin/python: | $(filter $(ROWS_PYTHON),$(NEWER_PYTHON))
	$(NEWER_PYTHON) -m venv $(ROWS_BUILD)/$*

$(ROWS_BUILD)/%/installed: bindings/python/tests_rows/requirements.txt | $(ROWS_BUILD)/%/bin/python
	$(@D)/bin/pip install --quiet --disable-pip-version-check 'Django==$*.*' -r $<
	touch $@

# Django's own tests are only in its source package.
$(ROWS_BUILD)/%/source: $(ROWS_BUILD)/%/installed
	rm -rf $@ $@.new && mkdir $@.new
	$(@D)/bin/pip download --quiet --disable-pip-version-check --no-deps --no-binary Django -d $@.new \
	    "Django==$$($(@D)/bin/python -m django --version)"
	tar -xf $@.new/*.tar.gz -C $@.new --strip-components=1 --wildcards '*/tests/file_storage'
	mv $@.new $@

test-rows: $(ROWS_BUILD)/$(ROWS_DJANGO)/source all
	$(call ROWS_RUN,$(ROWS_DJANGO)) -m unittest test_postgres test_sqlalchemy test_django test_commands test_guide

test-rows-django-%: $(ROWS_BUILD)/%/source all
	$(call ROWS_RUN,$*) -m unittest test_django

test-rows-site: $(ROWS_BUILD)/$(ROWS_DJANGO)/installed all
	$(call ROWS_RUN,$(ROWS_DJANGO)) -m unittest test_site

bench-rows: $(ROWS_BUILD)/$(ROWS_DJANGO)/installed build/lib/$(SONAME)
	@$(call ROWS_RUN,$(ROWS_DJANGO)) benches/uploads.py
