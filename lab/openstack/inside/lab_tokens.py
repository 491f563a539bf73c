"""Stands in for Keystone's middleware. A token is "PROJECT:ROLE,ROLE"; no token is an admin."""


def filter_factory(_global_conf):
    def wrap(application):
        def identify(environ, start_response):
            project, colon, roles = environ.get("HTTP_X_AUTH_TOKEN", "").partition(":")
            if not colon:
                project, roles = "admin", "admin,member,reader"
            environ.update(HTTP_X_USER_ID="lab", HTTP_X_PROJECT_ID=project, HTTP_X_ROLES=roles)
            return application(environ, start_response)

        return identify

    return wrap
